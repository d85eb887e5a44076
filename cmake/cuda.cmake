# Adds the CUDA back end.
