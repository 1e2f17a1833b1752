size: 512
