# An autoscaling GPU cluster on AWS. See docs/clusters.md, and run `ray up cluster.yaml` from this directory.
cluster_name: popseg
max_workers: 4
idle_timeout_minutes: 5
auth_mode: token

provider:
  type: aws
  region: us-west-2  # The region of cluster-access.yaml's stack.
  cache_stopped_nodes: false  # Stopped nodes would go on costing for their disks.

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # It plans, and trains nothing.
    node_config:
      InstanceType: m6i.xlarge
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      IamInstanceProfile: {Name: popseg-head}
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3, DeleteOnTermination: true}}
  gpu:
    min_workers: 0
    max_workers: 4
    # A sweep plans by these before any worker exists. Keep them true to the instance type.
    resources: {CPU: 16, GPU: 1, "accelerator_type:A10G": 1}
    node_config:
      InstanceType: g5.4xlarge
      InstanceMarketOptions: {MarketType: spot}
      ImageId: *image
      IamInstanceProfile: {Name: popseg-worker}
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, VolumeType: gp3, DeleteOnTermination: true}}

# Only the project's own files leave this machine.
file_mounts:
  ~/popseg/orchestrator: orchestrator
  ~/popseg/models/popseg_models: models/popseg_models
  ~/popseg/datasets/popseg_datasets: datasets/popseg_datasets
  ~/popseg/examples: examples
  ~/popseg/pyproject.toml: pyproject.toml
  ~/popseg/constraints.txt: constraints.txt
  ~/popseg/README.md: README.md
rsync_exclude: [__pycache__]

setup_commands:
  # A new Ubuntu machine runs apt itself for a while, so this waits for it.
  - >-
    test -x ~/popseg-uv/bin/pip || (for try in $(seq 30); do sudo apt-get update -qq && break; sleep 10; done
    && sudo apt-get -o DPkg::Lock::Timeout=600 install -y -qq python3-venv tmux && python3 -m venv ~/popseg-uv)
  # Ray requires the same patch version of Python on every node. uv finds or downloads it.
  - >-
    version=3.14.11; ~/popseg-venv/bin/python --version 2>/dev/null | grep -qxF "Python $version"
    || (~/popseg-uv/bin/pip install -q -c ~/popseg/constraints.txt uv
    && ~/popseg-uv/bin/uv venv --clear --seed --python $version ~/popseg-venv)
  - grep -qs popseg-venv ~/.bashrc || echo 'export PATH=~/popseg-venv/bin:$PATH' >> ~/.bashrc
  - cd ~/popseg && rm -rf build && ~/popseg-venv/bin/python -m pip install -q -c constraints.txt '.[aws]'
head_setup_commands: []
worker_setup_commands:
  # The image mounts the instance's NVMe disks here, so nothing is formatted. A g5.4xlarge has 600 GB, and a
  # default COCO fold has about 500 GB of features. Change the budget together with the instance type.
  - >-
    nvme=/opt/dlami/nvme; if mountpoint -q $nvme; then sudo install -d -o "$(id -u)" $nvme/popseg
    && { grep -qs POPSEG_FEATURE_CACHE= ~/.bashrc
    || echo "export POPSEG_FEATURE_CACHE=$nvme/popseg POPSEG_FEATURE_CACHE_GB=520" >> ~/.bashrc; };
    else echo "Warning: $nvme is not mounted, so the feature cache stays on the root volume." >&2; fi

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; RAY_USAGE_STATS_REPORT_URL=disabled ray start --head --port=6379 --object-manager-port=8076
    --autoscaling-config=~/ray_bootstrap_config.yaml --include-dashboard=false --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; RAY_USAGE_STATS_REPORT_URL=disabled ray start --address=$RAY_HEAD_IP:6379
    --object-manager-port=8076 --disable-usage-stats
