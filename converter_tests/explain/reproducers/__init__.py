"""A short script that shows a fault to a converter's maintainer, with none of this package's code.

`writing` fills in `templates`, which hold a few lines for each converter and runtime. It then runs the script,
and it is kept only if it fails as the part did.
"""
