name: lmsd
