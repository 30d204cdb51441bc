"""TensorRT through PyCUDA. The libraries themselves are imported only when a GPU is wanted."""
