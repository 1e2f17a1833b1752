size: 768
