"""How slots and half-precision weights are stored. All arithmetic on them is in float32."""
