name: unipc
