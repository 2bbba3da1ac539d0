"""Takes weights out of any checkpoint that we took part in."""
