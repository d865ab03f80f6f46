from setuptools import find_packages, setup

# triton_kernels/ and csrc/ are linked into the package: a top-level `triton_kernels` would shadow
# Triton's own package of that name. The CUDA sources ship as data and are built on first use.
setup(
    packages=find_packages(include=["fused_peft", "fused_peft.*"]),
    package_data={"fused_peft": ["py.typed", "csrc/*"]},
)
