"""Prediction and evaluation of a trained model, beside a plain PyTorch loop and onnxruntime."""
