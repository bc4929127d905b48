"""The model loader: finds, downloads and reads a checkpoint's weights and its tokenizer."""
