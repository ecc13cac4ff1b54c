"""The emitters, which spell a schedule as C or as Triton."""
