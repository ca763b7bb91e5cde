"""This folder goes on PYTHONPATH, where Python finds its `sitecustomize`. Nothing imports it.

Keep no other module here.
"""
