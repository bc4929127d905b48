"""The Ray Serve application, and the only code that imports Ray.

A request passes through ingress.py, tokenizer.py, generator.py and detokenizer.py, which app.py
joins into one graph. Each is a thin deployment around plain classes from `octavo`.
"""
