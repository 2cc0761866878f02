"""The metadata is in pyproject.toml. This adds `configs/` to the wheel as part of the package."""

from setuptools import find_namespace_packages, setup

setup(
    packages=[
        *find_namespace_packages(include=["person_search*"], exclude=["*.__pycache__"]),
        "person_search.configs",
    ],
    package_dir={"person_search.configs": "configs"},
    package_data={
        "": ["*.yaml", "*/*.yaml", "*.html", "*.css", "*.js", "*.safetensors", "py.typed"]
    },
)
