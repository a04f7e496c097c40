"""Faults between nodes: finding each other, agreeing, and moving tensors."""

from yoke.causes.cause import Cause, hint, likely, sure
from yoke.causes.context import CONNECTED, FAILED, RAN

_NCCL_CONNECT = (
    "{NCCL WARN|socketStartConnect:|socketPollConnect:|Net :} Connect to ... {failed|returned}",
    "{socketStartConnect|socketPollConnect}: {exceeded|connect returned|connect to}",
    "socketPollConnect poll() returned",
    "Call to connect {failed|timeout}",
)
_LOCAL_NAME = "{lo:|docker0|docker_gwbridge|veth|virbr|br-|cni0|cali|flannel|podman|lxcbr|tun0|usb0}"
_LOCAL_INTERFACE = (
    "{Using|Using interface|OOB} " + _LOCAL_NAME,
    "Using ... ]" + _LOCAL_NAME,
    "{Using|Using [0]} eth0:172.17.",
    "{NCCL WARN|Connect:} Connect to {127.|172.17.|169.254.|192.168.122.|fe80:}",
)
_LOOPBACK = ("{remote=|connect|connect to|peer} [{127.|::1]}", "Using the loopback address as fallback")

CAUSES = (
    Cause(
        id="rendezvous-unreachable",
        signs=(
            likely(
                "client socket has {timed out|failed to connect to any}",
                "RendezvousConnectionError",
                "RendezvousTimeoutError",
                "seconds waiting for clients",
                "connection to the C10d store has failed",
                "Timed out initializing process group in store based barrier",
                "TCP client failed to connect/validate to host",
                "Error: connect() timed out",
                "Cannot reach the head at",
                "The head waited # s for",
                until=CONNECTED,
            ),
            hint(
                "client socket has failed to connect to",
                "network addresses of ... cannot be retrieved",
                "store->get(0) got error",
                "wait timeout after #ms, keys:",
                "TCPStore( ... {Connection refused|timed out|No route to host|Name or service not known}",
                given=FAILED,
                until=RAN,
            ),
            hint("Waiting for the head at", unless=("Joined the head at",)),
        ),
        explanation="Nothing answered at the address where the nodes meet. The address is wrong, a firewall "
        "drops the port, or the head is not listening there.",
        remedy="Give every node the same `--master-addr`, an address of the head that the others can reach, "
        "and open `--master-port`. Containers need host networking. For torchrun, use "
        "`--rdzv-backend static` with `--node-rank`.",
    ),
    Cause(
        id="port-in-use",
        signs=(
            sure("attempting to bind on address ... address already in use"),
            # torchrun's nodes all try to bind the store's port, and those that lose carry on.
            sure(
                "EADDRINUSE",
                "Address already in use",
                "Port # is already in use.",
                "is used by a process already",
                "port at # is not available",
                until=CONNECTED,
            ),
            hint("server socket has failed to listen on any", unless=("Permission denied",), until=CONNECTED),
            likely("port is already allocated", "Only one usage of each socket address"),
        ),
        explanation="Another process holds the port, often an earlier run that has not ended.",
        remedy="Choose another `--port`, or `--master-port` if it is the nodes' port. `ss -ltnp` shows who "
        "holds it.",
    ),
    Cause(
        id="interface-not-found",
        signs=(
            sure(
                "Unable to find address for:",
                "no socket interface found",
                "NET/Socket : no interface found",
                "No usable listening interface found",
                "no NCCL_SOCKET_IFNAME interface found",
                "Unable to find interface for:",
                until=CONNECTED,
            ),
            sure("is neither AF_INET", given=("NCCL_SOCKET_IFNAME set",), unless=("Bootstrap : Using",)),
        ),
        explanation="`NCCL_SOCKET_IFNAME` or `GLOO_SOCKET_IFNAME` names no interface of this host. Names "
        "differ between nodes, and Gloo knows neither prefixes nor `^`.",
        remedy="Unset both, or set them on each node to a full name from `ip -brief address`.",
    ),
    Cause(
        id="wrong-interface",
        signs=(
            sure(*_NCCL_CONNECT, given=_LOCAL_INTERFACE, until=CONNECTED),
            sure("gloo ... {connect|remote=} [172.17."),
            likely("Connect: Connect to ... Network is unreachable", until=CONNECTED),
            likely("No interface found in the same subnet", given=_LOCAL_INTERFACE, until=CONNECTED),
        ),
        explanation="A rank offered the others an address that only its own host can reach, such as "
        "loopback or Docker's bridge.",
        remedy="Set `--master-addr` to the head's address on the network that the nodes share, and "
        "`NCCL_SOCKET_IFNAME` to each node's interface on it. Containers need host networking.",
        untested=True,
    ),
    Cause(
        id="gloo-loopback",
        signs=(
            sure("connectFullMesh failed", given=(*_LOOPBACK, "connectFullMesh failed ... no error")),
            sure("gloo/transport/tcp ... {connect|refused, remote=} [127."),
            hint("connectFullMesh failed"),
            hint("Using the loopback address as fallback", given=("gloo/transport/tcp",), until=CONNECTED),
        ),
        explanation="The host's name resolves to a loopback address, and Gloo told the other nodes to "
        "connect there.",
        remedy="Set `GLOO_SOCKET_IFNAME` on each node to the interface that reaches the others, or give the "
        "host's name its real address in `/etc/hosts`.",
    ),
    Cause(
        id="peer-port-blocked",
        signs=(
            likely(
                "{NCCL WARN|Connect:} Connect to ... {timed out|No route to host}",
                "connect returned {Connection timed out|No route to host}",
                "{socketStartConnect|socketPollConnect}: exceeded timeouts",
                "Call to connect failed : {Connection timed out|No route to host}",
                "gloo ... {connect|SO_ERROR} ... {No route to host|Connection timed out}",
                "The worker at ... cannot connect to the others",
                until=CONNECTED,
            ),
            hint(*_NCCL_CONNECT, until=CONNECTED),
        ),
        explanation="The nodes met, but their ranks then connect on ports chosen at random, and a firewall "
        "stops those.",
        remedy="Allow all TCP ports between the nodes, in both directions. `--master-port` alone is not "
        "enough.",
    ),
    Cause(
        id="ib-memlock",
        signs=(
            sure(
                "{ibv_reg_mr|ibv_reg_dmabuf_mr|ibv_create_qp|ibv_create_cq} ... Cannot allocate memory",
                "Call to {ibv_reg_mr|ibv_reg_mr_iova2|ibv_create_qp|ibv_create_cq} failed",
                "fi_mr_reg ... Cannot allocate memory",
            ),
            hint("RLIMIT_MEMLOCK is # bytes", given=FAILED, until=RAN),
        ),
        explanation="RDMA must lock its buffers in memory, and the limit on locked memory is too low. There "
        "is no lack of RAM.",
        remedy="Run `ulimit -l unlimited` before the start. In Docker, use `--ulimit memlock=-1` and "
        "`--cap-add IPC_LOCK`; under systemd, `LimitMEMLOCK=infinity`.",
        untested=True,
    ),
    Cause(
        id="ib-fabric-error",
        signs=(
            sure(
                "Got completion ... {error|status=} {12|IBV_WC_RETRY_EXC_ERR}",
                "ibv_modify_qp failed",
                "Failed to modify QP",
                "transport retry counter exceeded",
            ),
            likely("NET/IB : Got {completion|CQE with error}", "IBV_WC_RETRY_EXC_ERR"),
            hint("NET/IB ... Got async {event|error}", given=FAILED),
        ),
        explanation="The InfiniBand or RoCE path between two nodes carries no traffic, though TCP does. The "
        "usual reasons are a wrong GID index and adapters that are not wired to each other.",
        remedy="Set `NCCL_IB_DISABLE=1` to go over TCP, which is slower. To keep RDMA, name the working "
        "adapters in `NCCL_IB_HCA`, try `NCCL_CROSS_NIC=0`, and before NCCL 2.21 set `NCCL_IB_GID_INDEX`.",
        untested=True,
    ),
    Cause(
        id="node-version-skew",
        signs=(
            sure(
                "Version mismatch: The cluster was started with",
                "Mismatched NCCL version",
                "{Yoke's|torch's} version is ... on the node, but",
                unless=("patch version mismatch",),  # which Ray only warns of
            ),
            likely(
                "is neither AF_INET",
                "Message truncated : received # bytes instead of",
                "socketFinalizeAccept: wrong type",
            ),
        ),
        explanation="The nodes run different versions of Yoke, torch, NCCL, Ray or Python.",
        remedy="Install the same versions on every node, best from one image. Compare the output of "
        "`yoke collect-env` on each.",
    ),
    Cause(
        id="node-refused",
        signs=(
            likely(
                "The head refused this node",
                "Refused a node at",
                "does not know YOKE_CLUSTER_TOKEN",
                "Several nodes need a shared secret",
                until=RAN,
            ),
        ),
        explanation="The head turned a node away because its token, its checkpoint or one of its settings "
        "differs. The message says which.",
        remedy="Give every node the same `YOKE_CLUSTER_TOKEN`, the same checkpoint and a `--node-rank` of "
        "its own. Leave other flags off the joining nodes, which take the head's.",
    ),
    Cause(
        id="ray-unavailable",
        signs=(
            likely(
                "Ray is not installed",
                "Ray did not start",
                "no Ray answers at",
                "Could not find any running Ray instance",
                "{Failed|Unable} to connect to GCS",
                "No module named ray",
                given=FAILED,
                until=RAN,
            ),
        ),
        explanation="Ray was asked for, but it is not installed or no cluster answers.",
        remedy="Use `--distributed-executor-backend mp`, with `--nnodes` for several hosts. For Ray, run "
        "`pip install ray` and check `RAY_ADDRESS` with `ray status`.",
    ),
    Cause(
        id="ray-placement-stuck",
        signs=(
            likely(
                "No available node types can fulfill",
                "Waiting for creating a placement group",
                "Cannot provide a placement group",
                "Ray does not allocate any GPUs on the driver node",
                "Every node should have a unique IP address",
                "resource request cannot be scheduled right now",
                "Current node has no GPU available",
                "CPUs of Ray's cluster, but it has",
                until=(*CONNECTED, "All workers will run on this host"),
            ),
        ),
        explanation="Ray cannot place the workers. Other jobs hold the devices, or the engine asks for a "
        "node by another address than Ray knows it by.",
        remedy="Compare `-tp` times `-pp` with what `ray status` shows as free. For vLLM, set `VLLM_HOST_IP` "
        "on each node to the address that Ray lists for it.",
    ),
)
