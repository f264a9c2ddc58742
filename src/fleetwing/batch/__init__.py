"""Files of requests in, files of answers out, with no finished work lost in between."""
