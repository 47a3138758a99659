"""Edits that hold once llama.cpp has quantised the model."""
