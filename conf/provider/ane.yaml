name: ane
