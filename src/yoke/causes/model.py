"""Faults of the checkpoint, of the settings, and of fitting the two into the devices' memory."""

from yoke.causes.cause import Cause, hint, likely, sure
from yoke.causes.context import LOADED, RAN

_FULL = (
    "{CUDA|HIP} out of memory",
    "CUDA error: out of memory",
    "torch.{|cuda.}OutOfMemoryError",
    "cudaMalloc failed: out of memory",
)
_LOADING = ("{load_model|create_weights|load_weights|from_pretrained|_initialize_model|model_loader/}",)
_MAKING_CACHE = ("{_allocate_kv_cache|allocate_gpu_cache|initialize_kv_cache}",)

CAUSES = (
    Cause(
        id="bad-setting",
        signs=(
            hint(
                "yoke: error: {--|-tp|-pp|Two models are named|unrecognized arguments}",
                "yoke {serve|plan|doctor}: error:",
                "is not a setting of Yoke",
                "is greater than the derived max_model_len",
                until=RAN,
            ),
        ),
        explanation="A setting is out of range, or does not go with another setting or with the model.",
        remedy="Change the setting that the message names. `yoke serve --help` lists them all.",
    ),
    Cause(
        id="model-not-found",
        signs=(
            likely(
                "The model folder ... does not exist",
                "is not a folder, and the hub did not supply it",
                "is a file. Name the folder that holds",
                "is not a local folder and is not a valid model identifier",
                "{RepositoryNotFoundError|RevisionNotFoundError|GatedRepoError|LocalEntryNotFoundError}",
                "trying to access a gated repo",
                unless=LOADED,
            ),
        ),
        explanation="The model is neither a folder on this host nor a repository that the hub will supply.",
        remedy="Check the model's name and `--revision`, or name the folder that holds `config.json`. A "
        "gated or private model needs `HF_TOKEN`.",
    ),
    Cause(
        id="model-files-bad",
        signs=(
            sure(
                "Error while deserializing header",
                "{MetadataIncompleteBuffer|HeaderTooLarge|HeaderTooSmall|InvalidHeaderDeserialization}",
                "PytorchStreamReader failed",
                "SafetensorError: ... {incomplete|invalid|header|EOF}",
                "unexpected EOF, expected # more bytes",
                "integrity check failed, expected sha256",
                "without having git-lfs installed",
                "Unable to load weights from ... checkpoint file",
                "UnpicklingError: invalid load key",
                "The file may be incomplete or damaged",
                "Consistency check failed: file should be of size",
                "The checkpoint {lacks the tensor|has tensors that the model does not use}",
                "but config.json implies",
            ),
            sure(
                "Repo id must {be in the form|use alphanumeric chars}",
                "does not appear to have a file named",
                "Cannot find any model weights",
                "weights were not initialized from checkpoint",
                "Can't load the configuration of",
                "No supported config format found",
                "No such file or directory: ... {config.json|tokenizer.model|pytorch_model}",
                "no file named ... found in directory",
                "No such file or directory: ... .safetensors",
                "config file at ... is not a valid JSON",
                "{config.json|index.json} is not valid JSON",
                "has no {weights. It needs|tokenizer. Copy|weight_map}",
                "{Cannot load the tokenizer in|Can't load tokenizer for|No tokenizer file found}",
                "Incorrect path_or_model_id",
                "Invalid repository ID or local directory",
                until=LOADED,
            ),
        ),
        explanation="A file of the checkpoint is cut short, damaged or missing, perhaps on one node only. A "
        "clone made without Git LFS looks the same.",
        remedy="Download the checkpoint again, and check that the disk has room. Every node needs a whole "
        "copy at the path that it is given.",
    ),
    Cause(
        id="model-unsupported",
        signs=(
            likely(
                "is not supported. Yoke runs",
                "Model architectures ... are not supported",
                "does not recognize this architecture",
                "is stored as ... which is not supported",
                unless=LOADED,
            ),
        ),
        explanation="The engine does not implement this model's architecture, or the format of its weights.",
        remedy="Choose a checkpoint of a family and format that the message lists, or upgrade.",
    ),
    Cause(
        id="tp-not-divisible",
        signs=(
            sure(
                "divisible by {|the} {tensor parallel|tensor_parallel|tp_size|tp size|tensor model parallel}",
                "divisible by {|the} {mp_size|ep_size|world size|world_size|number of GPUs|num_shard|TP}",
                "heads ... {must be|should be|is not|not} {|evenly} divisible",
                "{in ensure_divisibility|tp_size % self.total_num_kv_heads == 0}",
                "not aligned with the quantized weight shape",
                "size_k must divisible by",
                "not divisible by {weight quantization block|min_thread|group_size|group size}",
                "heads % {tp_size|attn_tp_size|self.tp_size|tensor_model_parallel_world_size} == 0",
                "AssertionError: # is not divisible by #",
                until=RAN,
            ),
        ),
        explanation="That engine splits heads and quantization blocks evenly, and their number is no "
        "multiple of the tensor-parallel size.",
        remedy="Yoke takes any `-tp`. Elsewhere, choose a size that divides the heads and the blocks, and "
        "use the other cards as pipeline stages.",
    ),
    Cause(
        id="gpu-memory-busy",
        signs=(
            sure(
                "Free memory on device ... less than desired",
                "memory capacity is unbalanced",
                "Error in memory profiling. Initial free memory",
                until=RAN,
            ),
            likely(
                "CUDA error: out of memory",
                given=("{mem_get_info|cudaMemGetInfo|_cuda_setDevice}", "in init_device"),
                unless=(*LOADED, *_LOADING),
            ),
            hint("Cuda failure {|2} out of memory", unless=LOADED),
            # A card that needs a reset gives the same answer.
            likely("{is|are} busy or unavailable", until=RAN),
        ),
        explanation="Another process already holds much of the card's memory, often a worker of an earlier "
        "run.",
        remedy="Stop the process that `nvidia-smi` lists on the card, choose other cards with "
        "`CUDA_VISIBLE_DEVICES`, or lower `--gpu-memory-utilization`.",
        untested=True,
    ),
    Cause(
        id="weights-oom",
        signs=(
            sure("The weights of rank ... is free there", "Failed to load model - not enough GPU memory"),
            likely(*_FULL, given=_LOADING, unless=(*_MAKING_CACHE, "in profile_run")),
            hint(
                *_FULL,
                given=("Load weight begin", "{Starting to load|error loading} model", "checkpoint shards"),
                unless=LOADED,
            ),
        ),
        explanation="A device's share of the weights is larger than its free memory.",
        remedy="Spread the model over more devices with `-tp` or `-pp`, or choose a smaller or quantized "
        "checkpoint. `yoke plan` shows what fits.",
    ),
    Cause(
        id="kv-cache-too-small",
        signs=(
            sure(
                "that can be stored in KV cache",
                "KV cache is needed",
                "No available memory for the cache blocks",
                "Not enough memory. Please try to increase",
                "{not enough|insufficient|leave no GPU|no available} memory for {|the} KV cache",
                "larger than the available KV cache memory",
                "The KV cache {has no room for one block|is set to # tokens, but}",
                "but the KV cache holds # tokens",
            ),
            likely(*_FULL, given=_MAKING_CACHE),
            hint(*_FULL, given=("in profile_run", "in init_memory_pool")),
        ),
        explanation="The weights fit, but what is left cannot hold the KV cache for one sequence of the "
        "full context.",
        remedy="Lower `--max-model-len`, raise `--gpu-memory-utilization`, or add devices. `yoke plan` shows "
        "how many tokens fit.",
    ),
)
