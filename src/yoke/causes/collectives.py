"""Faults in the exchange of tensors between the ranks of one host, and in NCCL itself."""

from yoke.causes.cause import END, Cause, hint, likely, sure
from yoke.causes.context import CONNECTED, LOADED, RAN, TIMED_OUT, WSL

_NO_SEGMENT = ("Error while {creating|attaching to} shared memory segment",)
# One rank has sent a cuMem handle, and the other has read it as a segment's name and size.
_EMPTY_SEGMENT = ("attaching to shared memory segment {... (size 0)|/dev/shm/nccl- (size}",)
_CUDA_REFUSED = ("ncclUnhandledCudaError", "unhandled cuda error")
_PINNING = (
    "{.pin_memory(|pin_memory=True|pin_memory=pin_memory|pin_memory=self.pin_memory}",
    "in pin memory thread",
    "{cudaHostAlloc|cudaHostRegister|cudaMallocHost|CachingHostAllocator|_allocate_cpu_cache}",
)
_PEER_TO_PEER = ("via P2P/",)
_ACROSS_NODES = ("via NET/", "spans across nodes", "nNodes {2|3|4|8} localRanks")

CAUSES = (
    Cause(
        id="pinned-memory-limit",
        signs=(
            sure(*_NO_SEGMENT, given=_CUDA_REFUSED),
            sure("{shmutils.cc|include/shm.h}:# NCCL WARN Cuda failure", "Failed to CUDA host alloc"),
            sure("{cudaHostAlloc|cudaHostRegister|cudaMallocHost} ... out of memory"),
            sure("CUDA error: out of memory", given=_PINNING),
            sure("Cuda failure {|2} out of memory", given=WSL),
            hint("CUDA error ... out of memory", given=WSL),
        ),
        explanation="CUDA would not pin more host memory. WSL2 allows little, and NCCL pins a buffer "
        "for each connection, so it runs out from about four cards on. A larger `/dev/shm` does not help.",
        remedy="Lower `-tp` to 2, or set `NCCL_MAX_NCHANNELS=1` and `NCCL_BUFFSIZE=1048576`, and then "
        "`NCCL_SHM_DISABLE=1`. Native Linux has no such limit.",
        untested=True,
    ),
    Cause(
        id="shm-too-small",
        signs=(
            sure(*_NO_SEGMENT, unless=(*_CUDA_REFUSED, *_EMPTY_SEGMENT)),
            sure(
                "failed to extend /dev/shm",
                "/dev/shm/ ... No space left on device",
                "No space left on device ... /dev/shm",
                "posix_fallocate failed",
                "unable to write to file </torch_",
                "unable to allocate shared memory",
                "insufficient shared memory (shm)",
                "Insufficient space in /dev/shm",
                "{SemLock|SharedMemory|shm_open|ftruncate}( ... No space left on device",
            ),
            likely(
                "Bus error",
                "SIGBUS",
                "{exit code|exitcode|return code|exit status} {|:|=} -7",
                "Caught signal 7",
            ),
            hint("/dev/shm has only # bytes", given=("ncclSystemError", "unhandled system error")),
            hint("in ncclShmOpen"),
        ),
        explanation="Ranks on one host talk through `/dev/shm`, and it is full. A container gets only 64 MB "
        "of it by default.",
        remedy="Start the container with `--shm-size 8g` or `--ipc=host`. In Kubernetes, mount an `emptyDir` "
        "with `medium: Memory` at `/dev/shm`.",
        untested=True,
    ),
    Cause(
        id="p2p-broken",
        signs=(
            likely(
                "timeout: WorkNCCL(SeqNum=1,",
                "last completed NCCL work: -1",
                given=_PEER_TO_PEER,
                unless=_ACROSS_NODES,
            ),
            likely(
                "KeyboardInterrupt",
                "No available shared memory broadcast block",
                given=_PEER_TO_PEER,
                unless=(*_ACROSS_NODES, *LOADED),
            ),
            hint(
                "{Init COMPLETE|Connected all rings|Connected all trees|use ring PXN # GDR #} {|^C}" + END,
                "via P2P/{IPC|CUMEM|direct pointer}{|/read} {|^C}" + END,
                "Init timings ... rest #.#) {|^C}" + END,
                "{Launch mode Parallel|Launch mode Group/CGMD} {|^C}" + END,
                given=_PEER_TO_PEER,
                unless=(*_ACROSS_NODES, *LOADED),
            ),
            # nccl-tests has printed the head of its table, and no row.
            hint("(GB/s) {|^C}" + END, unless=(*_ACROSS_NODES, "via SHM", "via direct shared memory")),
            hint("IO_PAGE_FAULT", "DMAR: [DMA {Write|Read}", until=RAN),
        ),
        explanation="The cards claim that they can reach each other's memory over PCIe, but ACS or the IOMMU "
        "drops the traffic, so the first collective never ends. A log shows this only by where it stops.",
        remedy="Set `NCCL_P2P_DISABLE=1`, which costs some bandwidth. To regain it, turn off ACS in the "
        "firmware or boot with `iommu=pt`.",
        untested=True,
    ),
    Cause(
        id="nccl-cumem-host",
        signs=(
            sure("{Cuda failure|CUDA error} 217", *_EMPTY_SEGMENT, unless=("p2p.cc:# NCCL WARN",)),
            sure(
                "shm.cc:# NCCL WARN Cuda failure", "{cuMemHostAlloc|ncclCuMemHostAlloc} ... fail", unless=WSL
            ),
            hint("peer access is not supported between these two devices", until=RAN),
            likely("{ncclCuMemHostEnable|ncclCuMemHostAlloc}", given=("{Segmentation fault|SIGSEGV}",)),
        ),
        explanation="From version 2.24 on, NCCL shares host buffers in a way that some drivers refuse on "
        "cards with no peer access.",
        remedy="Set `NCCL_CUMEM_HOST_ENABLE=0`, or upgrade to a driver for CUDA 13.",
        untested=True,
    ),
    Cause(
        id="nvls-bind-failed",
        signs=(
            sure(
                "nvls.cc:# NCCL WARN {Cuda failure|Failed}",
                "Failed to bind NVLink SHARP",
                "cuMulticast{BindMem|BindAddr|Create} ... {failed|error}",
                until=CONNECTED,
            ),
            likely("nvls.cc:# -> #", until=CONNECTED),
            hint("NVLS Bind mem ... size #" + END),
            # Other ranks and communicators may still report that they have connected.
            hint("nvls.cc:# NCCL WARN Cuda failure", given=_CUDA_REFUSED, until=RAN),
        ),
        explanation="NCCL could not set up multicast on the NVSwitch, which is left in a bad state, most "
        "often by a restart of Fabric Manager with no reset of the cards.",
        remedy="Set `NCCL_NVLS_ENABLE=0`. A reboot clears the switch.",
        untested=True,
    ),
    Cause(
        id="nccl-no-graph-capture",
        signs=(
            sure("NCCL cannot be captured in a graph", "Capturing NCCL collectives is only allowed with"),
            hint(
                "NCCL error: invalid usage",
                given=("Capturing the model for CUDA graphs", "in capture_model", "+cuda11.0"),
            ),
        ),
        explanation="NCCL cannot join a CUDA graph if it was built for a CUDA before 11.3, or if the driver "
        "is older than R465. Often the process has loaded a second, older NCCL beside torch's.",
        remedy="Use `--enforce-eager`, or remove the older NCCL (`nvidia-nccl-cu11` is one). For vLLM, point "
        "`VLLM_NCCL_SO_PATH` at torch's copy.",
        untested=True,
    ),
    Cause(
        id="custom-allreduce-failed",
        signs=(
            sure("Cuda error ... custom_all_reduce.{cuh|cu}:# {invalid|peer|operation|unknown|unspecified}"),
            likely("{Cuda error|Runtime check failed at} ... custom_all_reduce.{cuh|cu}:#"),
            likely(
                "CUDA error: invalid argument",
                given=("{get_graph_buffer_ipc_meta|_share_cuda_|cudaIpcOpenMemHandle}",),
            ),
            likely("Tensors allocated with expandable_segments:True cannot be shared"),
        ),
        explanation="vLLM's or SGLang's own all-reduce could not share a buffer between cards. The usual "
        "reason is `expandable_segments`, whose memory cannot be shared that way.",
        remedy="Take `expandable_segments` out of `PYTORCH_CUDA_ALLOC_CONF`, or give that engine "
        "`--disable-custom-all-reduce`.",
        untested=True,
    ),
    Cause(
        id="empty-step-broadcast",
        signs=(
            sure(
                "Metadata.__init__() missing ... required positional arguments",
                "__init__() missing ... required positional arguments: num_prefills",
                given=("{_get_worker_input_from_broadcast|from_broadcasted_tensor_dict}",),
                unless=("in profile_run",),
            ),
            likely("Metadata.__init__() missing # required positional arguments: num_prefills"),
        ),
        explanation="vLLM 0.6 sends a step with no tokens without its attention fields, and the workers fail "
        "to decode it. A full KV cache with `n` above 1 is the likely trigger.",
        remedy="Yoke's step message is valid when empty, so this cannot happen in it. For vLLM, upgrade, or "
        "send only requests with `n` of 1.",
        untested=True,
    ),
    Cause(
        id="collectives-failed",
        signs=(),
        explanation="The ranks could not exchange tensors by any means that Yoke tried, or what arrived had "
        "the wrong values.",
        remedy="Run `yoke doctor` with the same flags and `NCCL_DEBUG=INFO`, to see where each attempt "
        "stops. `-tp 1` needs no collectives.",
        untested=True,
    ),
    Cause(
        id="collective-timeout",
        signs=(hint(*TIMED_OUT),),
        explanation="A rank came late to a collective, or never came. Those that report the timeout are the "
        "ones that waited, and the log does not say what held up the other.",
        remedy="Read the log of the rank that reports nothing, or look at it with `py-spy dump`. If it was "
        "still loading, copy the checkpoint to a local disk.",
        untested=True,
    ),
)
