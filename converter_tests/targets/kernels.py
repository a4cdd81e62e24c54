"""The choices of the option `kernels` that compute as a phone does, through LiteRT's CompiledModel."""

XNNPACK_FP16 = "xnnpack-fp16"
GPU = "gpu"
GPU_FP32 = "gpu-fp32"
COMPILED = (XNNPACK_FP16, GPU, GPU_FP32)

NO_VULKAN = (
    "no Vulkan driver works here. Install your GPU's, or Mesa 25 or later for a software GPU: "
    "`apt install mesa-vulkan-drivers libvulkan1` (on Debian 12, from bookworm-backports), or conda-forge's "
    "mesa-lavapipe and libvulkan-loader, with VK_DRIVER_FILES at its lvp_icd file and LD_LIBRARY_PATH at its lib folder"
)
