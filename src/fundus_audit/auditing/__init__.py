"""The audit of one image: which maps it needs, and what is measured on them."""
