"""Faults of the driver, the cards and the libraries built for them."""

from yoke.causes.cause import Cause, hint, likely, sure
from yoke.causes.context import CONNECTED, FAILED, LOADED, RAN, WSL

CAUSES = (
    Cause(
        id="no-gpu-visible",
        signs=(
            likely(
                "Failed to infer device type",
                "No CUDA GPUs are available",
                "Found no NVIDIA driver",
                "no CUDA-capable device is detected",
                "{libcuda.so.1|libnvidia-ml.so.1}: cannot open shared object",
                "{CUDA_ERROR_NO_DEVICE|cudaErrorNoDevice|NVMLError_LibraryNotFound|NVMLError_DriverNotLoaded}",
                "could not select device driver ... gpu",
                "couldn't communicate with the NVIDIA driver",
                "only supported with GPUs, no GPUs found",
                "No accelerator ... is available",
                "Device string must not be empty",
                "libcuda.so cannot found",
                "Failed to initialize NVML: Unknown Error",
                until=LOADED,
            ),
            hint(
                "running on UnspecifiedPlatform",
                "NVIDIA Driver was not detected",
                "Can't initialize NVML",
                given=FAILED,
                until=LOADED,
            ),
            hint("NVML Shared Library Not Found", "Driver Not Loaded", until=LOADED),
        ),
        explanation="The process sees no GPU: none was passed into its container, the driver is not loaded, "
        "or `CUDA_VISIBLE_DEVICES` hides them all.",
        remedy="Use `--device cpu`, or make `nvidia-smi` work where the engine runs. In Docker that takes "
        "`--gpus all`, and in Kubernetes a limit for `nvidia.com/gpu`.",
        untested=True,
    ),
    Cause(
        id="torch-without-cuda",
        signs=(
            sure(
                "Torch not compiled with CUDA enabled",
                "Distributed package doesn't have NCCL built in",
                "libtorch_cuda.so: cannot open shared object",
                "torch._C has no attribute _cuda_",
                until=RAN,
            ),
        ),
        explanation="The installed torch is a CPU build, so it cannot use a GPU even where there is one.",
        remedy="Use `--device cpu`, or install a CUDA build of torch in its place.",
    ),
    Cause(
        id="driver-too-old",
        signs=(
            sure(
                "driver on your system is too old",
                "driver version is insufficient",
                "compiled with an unsupported toolchain",
                "{cudaErrorInsufficientDriver|cudaErrorUnsupportedPtxVersion|UNSUPPORTED_PTX_VERSION}",
                "unsatisfied condition: cuda>=",
                "requires a newer CUDA driver",
                "API call is not supported in the installed CUDA driver",
                "Unsupported .version ... current version is",
                "undefined symbol: cuTensorMapEncode",
                "{CUDA_ERROR_INSUFFICIENT_DRIVER|cudaErrorCallRequiresNewerDriver}",
                until=RAN,
            ),
            hint("device kernel image is invalid"),
        ),
        explanation="torch or a kernel was built for a newer CUDA than the driver supports.",
        remedy="Upgrade the driver, or install a torch built for the CUDA version that `nvidia-smi` shows.",
        untested=True,
    ),
    Cause(
        id="driver-library-mismatch",
        signs=(
            sure(
                "unsupported display driver / cuda driver combination",
                "forward compatibility was attempted",
                "Driver/library version mismatch",
                "RM has detected an NVML/RM version mismatch",
                "NVRM: API mismatch",
                "{Error|Cuda failure|CUDA error|returned} {803|804}{:| system| forward}",
                "[{803|804}] Call to cuInit",
                "{SYSTEM_DRIVER_MISMATCH|COMPAT_NOT_SUPPORTED_ON_DEVICE|LibRmVersionMismatch}",
                "{cudaErrorSystemDriverMismatch|cudaErrorCompatNotSupportedOnDevice}",
                "kernel version ... does not match DSO version",
                until=RAN,
            ),
        ),
        explanation="The driver's library is of another version than its kernel module. Either the driver "
        "was upgraded with no reboot, or an image's compatibility library hides the host's.",
        remedy="Reboot after a driver upgrade. In a container, take `/usr/local/cuda/compat` out of "
        "`LD_LIBRARY_PATH` and out of `/etc/ld.so.conf.d`.",
        untested=True,
    ),
    Cause(
        id="fabric-manager-down",
        signs=(
            sure(
                "system not yet initialized",
                "Error 802:",
                "{[802] Call to cuInit|cudaGetDeviceCount returned 802}",
                "nvidia-fabricmanager.service{ failed|: Failed}",
                "{CUDA_ERROR_SYSTEM_NOT_READY|cudaErrorSystemNotReady}",
                "fabric manager ... {don't|doesn't|does not} match with driver version",
                "Failed to start NVIDIA fabric manager",
            ),
        ),
        explanation="On a host with NVSwitches, CUDA cannot start until Fabric Manager has set them up. "
        "It is not running, or its version is not the driver's. `nvidia-smi` works all the same.",
        remedy="Install Fabric Manager in exactly the driver's version, and run "
        "`systemctl start nvidia-fabricmanager` on the host.",
        untested=True,
    ),
    Cause(
        id="wsl-multi-gpu-init",
        signs=(
            sure(
                "cudaGetDeviceCount ... Error 2: out of memory",
                "cudaGetDeviceCount returned 2 -> out of memory",
            ),
            sure(
                "{cuInit|cudaGetDeviceCount} ... {out of memory|OUT_OF_MEMORY|returned 2}",
                "failed to initialize CUDA: out of memory",
                given=WSL,
            ),
        ),
        explanation="Under WSL2, CUDA can fail to start on some sets of cards though each works alone. It "
        "reports a lack of memory, but nothing has been allocated yet.",
        remedy="Find the card that spoils the set with `yoke doctor`, leave it out of `CUDA_VISIBLE_DEVICES` "
        "and lower `-tp` to match. Native Linux does not have this fault.",
        untested=True,
    ),
    Cause(
        id="gpu-arch-unsupported",
        signs=(
            sure(
                "no kernel image is available",
                "Bfloat16 is only supported on GPUs",
                "{cudaErrorNoKernelImageForDevice|CUDA_ERROR_NO_BINARY_FOR_GPU}",
                "not supported for the current GPU. Minimum capability",
                "FlashAttention only supports Ampere",
                "{requires|does not support} .target sm_#",
                "is not defined for option gpu-name",
                "Unsupported gpu architecture",
                "not supported in this architecture",
                "too old to be supported by the triton GPU compiler",
                "requires GPUs with sm# or higher",
                "but your GPU has capability ... (too old)",
                "assert is_fa_version_supported",
                "Unsupported conversion from {bf16|f16} to",
                "GPUs with compute capability below # ... are not supported",
                until=RAN,
            ),
            likely(
                "only supported on ... with compute capability",
                "requires ... compute capability {>=|of at least|#.# or}",
                "{Min capability|Minimum capability}: #. Current capability",
                given=FAILED,
                unless=("Cannot use FA version",),
                until=RAN,
            ),
            hint(
                "is not compatible with the current PyTorch installation",
                "no longer supports this GPU",
                until=RAN,
            ),
        ),
        explanation="The installed build has no kernels for this generation of card, or the card lacks the "
        "number format that was asked for.",
        remedy="Yoke needs an Ampere or later card, or `--device cpu`. Otherwise install a torch whose "
        "`torch.cuda.get_arch_list()` covers the card, or use `--dtype float16` where bfloat16 is lacking.",
        untested=True,
    ),
    Cause(
        id="gpu-hardware-fault",
        signs=(
            sure(
                "uncorrectable {ECC|NVLink} error",
                "{cudaErrorECCUncorrectable|cudaErrorNvlinkUncorrectable|ECC_UNCORRECTABLE|GpuIsLost}",
                "fallen off the bus",
                "GPU is lost",
                "GPU requires reset",
                "{NV_ERR_RESET_REQUIRED|NVMLError_ResetRequired}",
                "Xid {48|74|79|94|95|119|145|149}",
                "Xid (PCI: ... ): {48|64|74|79|94|95|119|120|140},",
                "Xid (PCI: ... Fatal XC",
                "{Uncontained|Contained} ECC error",
                "Invalid access of peer GPU memory over nvlink or a hardware error",
                "RmInitAdapter failed",
                "Unable to determine the device handle for GPU",
                "uncorrectable double bit error",
            ),
        ),
        explanation="A card has reported a memory error that it cannot correct, or has dropped off the bus. "
        "The fault follows the card and not the job.",
        remedy="Leave the card out of `CUDA_VISIBLE_DEVICES` and lower `-tp`. Look for Xid lines in `dmesg`, "
        "reset the card or reboot, and replace it if the fault returns.",
        untested=True,
    ),
    Cause(
        id="too-few-gpus",
        signs=(
            sure(
                "invalid device ordinal",
                "{larger|greater|more} than the number of available GPUs",
                "number of required {GPUs|devices} exceeds the total number of available",
                "exceeds the total number of available GPUs",
                "local rank # is out of bounds",
                "device >= 0 && device < num_gpus",
                "must be less than or equal to the number of visible devices",
                "Invalid device id",
                "less than {|than} max local gpu count",
                "Not enough GPUs",
                "Attempting to deserialize object on CUDA device # but torch.cuda.device_count() is",
                "Invalid number of GPUs: # requested",
                until=RAN,
            ),
            # On a cluster this warning counts one node's cards, and is harmless.
            sure("exceeds available GPUs", given=("Started a local Ray instance",), until=LOADED),
        ),
        explanation="There are more ranks than visible cards, so the highest ranks have none.",
        remedy="Lower `-tp` or `-pp` until their product is the number of cards, or add nodes. Check that "
        "`CUDA_VISIBLE_DEVICES` lists every card.",
        untested=True,
    ),
    Cause(
        id="duplicate-gpu",
        signs=(
            sure(
                "Duplicate GPU detected",
                "Multiple Ranks are using the same GPU",
                "rank # and rank # both on CUDA device",
            ),
        ),
        explanation="Two ranks chose the same card, which NCCL refuses.",
        remedy="List each card once in `CUDA_VISIBLE_DEVICES`, and give nodes that share a host different "
        "cards. In a script of your own, call `torch.cuda.set_device(local_rank)` before any collective.",
        untested=True,
    ),
    Cause(
        id="library-mismatch",
        signs=(
            likely(
                "undefined symbol:",
                "{libcudart|libnccl|libcublas|libcudnn|libcusparseLt}.so.#: cannot open shared object",
                "operator torchvision::nms does not exist",
                "version {GLIBCXX_|GLIBC_|CXXABI_} ... not found",
                "symbol ... not defined in file lib",
                "were compiled with different CUDA {|major} versions",
                "_OpNamespace _C object has no attribute",
                given=(*FAILED, "ImportError", "symbol lookup error"),
                until=CONNECTED,
            ),
        ),
        explanation="A compiled library was loaded beside another NCCL, CUDA or torch than it was built for.",
        remedy="Install into a fresh virtual environment, with a single `nvidia-nccl` package. Take other "
        "copies of NCCL and CUDA out of `LD_LIBRARY_PATH` and `LD_PRELOAD`.",
        untested=True,
    ),
    Cause(
        id="triton-unusable",
        signs=(
            sure(
                "Failed to find C compiler",
                "Python.h{: No such file| not found}",
                "Cannot find a working triton installation",
                until=RAN,
            ),
            likely("No module named triton", "cannot find -lcuda", given=FAILED, until=RAN),
        ),
        explanation="The GPU kernels are built by Triton as the engine starts. That takes Triton itself, a C "
        "compiler and Python's headers, and one of them is missing.",
        remedy="Install `triton`, a compiler and the headers: on Debian or Ubuntu, "
        "`apt install gcc python3-dev`. `--device cpu` needs none of them.",
        untested=True,
    ),
    Cause(
        id="fork-after-cuda-init",
        signs=(
            sure("Cannot re-initialize CUDA in forked subprocess"),
            likely(
                "CUDA {error: initialization error|driver initialization failed}",
                given=("popen_fork", "ForkProcess", "in DataLoader worker process"),
            ),
        ),
        explanation="A process used CUDA and then forked, and CUDA does not work in the child.",
        remedy="Yoke never forks its workers, so look for a fork in the calling script and use the `spawn` "
        "start method there. For vLLM, set `VLLM_WORKER_MULTIPROC_METHOD=spawn`.",
        untested=True,
    ),
    Cause(
        id="kernel-illegal-access",
        signs=(
            likely(
                "illegal memory access",
                "{cudaErrorIllegalAddress|CUDA_ERROR_ILLEGAL_ADDRESS}",
                "CUDA error: misaligned address",
                "Memory access fault by GPU",
                "Warp {Illegal|Out Of Range} Address",
                "an illegal instruction was encountered",
            ),
        ),
        explanation="A kernel touched memory that is not its own. This is a bug in software. NCCL's watchdog "
        "is often the first to notice, but is not at fault.",
        remedy="Upgrade. If it persists, run with `--enforce-eager` and `CUDA_LAUNCH_BLOCKING=1` so that the "
        "trace names the kernel, and report it with the output of `yoke collect-env`.",
        untested=True,
    ),
)
