name: ddim
