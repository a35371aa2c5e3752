"""The metadata is in pyproject.toml. This file only puts configs/ into the wheel."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["ssd_jax*"]), "ssd_jax._configs"],
    package_dir={"ssd_jax._configs": "configs"},
    package_data={"ssd_jax": ["py.typed", "models/**/*", "parallel/*.txtpb"]},
    include_package_data=False,
)
