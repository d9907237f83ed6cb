"""Code that all layers use: validation, pytrees, lerp, rounding and storage."""
