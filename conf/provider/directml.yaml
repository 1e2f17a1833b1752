name: directml
