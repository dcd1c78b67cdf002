"""Every reliance on behaviour that MLX does not document. `tests/quirks` names each."""
