size: null  # the size that the model was trained at
