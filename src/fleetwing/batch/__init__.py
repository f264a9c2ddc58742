"""Files of requests in, files of answers out, with no finished work lost in between.

`formats` reads a file into a `RequestFile` of `items`. `runner` answers the items. `journal` keeps each
answer under its request's fingerprint, and at the end has the `RequestFile` write the output. `tables` does
the same for a table and a prompt. `datasets` reads the files that `eval`, `reduce-vocab` and `train-draft`
take.
"""
