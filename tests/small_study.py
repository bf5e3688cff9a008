"""The study that several tests share."""

NASTY = r"=1+<b>50% & $x_1$ \input{y}"


STUDY = f"""
title = "<i>Mine</i>"

[federation]
model = {{ name = "mlp", widths = [16] }}
clients = 2
rounds = 2
max_examples = 1

[grid]
compressor = [{{ name = "cast", label = '{NASTY}' }}]
defence = ["none", [{{ name = "clip" }}, {{ name = "noise", std = 5.0 }}]]
seed = [0, 1]

[attack]
seconds = 0.1
"""
