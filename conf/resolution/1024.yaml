size: 1024
