"""Not flash-attention: importing this package puts rapt.compat.fa3 inside it."""

from rapt.compat._install import replace_shim

replace_shim(__name__)
