"""Finds the packages. setup.cfg cannot, since `reference/` installs under another name."""

from setuptools import find_packages, setup

setup(packages=[*find_packages(include=["numba_rnn*"]), "numba_rnn_reference"])
