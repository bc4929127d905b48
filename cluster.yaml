# ray up cluster.yaml, from this folder, once ImageId is filled in. docs/guides/clusters.md is the manual.
cluster_name: octavo
max_workers: 6
idle_timeout_minutes: 5
auth_mode: token

# The security group that Ray makes admits SSH, and the nodes to one another.
provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false  # a stopped node still pays for its disk

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources:
      CPU: 0  # keeps generators away from Ray's control processes
      octavo_front: 8  # places for light stages; a redeploy holds the old and the new at once
      octavo_gpu_workers: &gpus 4  # how many GPUs can be launched, for `device` and `max_replicas`
    node_config:
      InstanceType: m7i.2xlarge
      # One image for all nodes, since Ray needs one version of Python. It is an id and not
      # resolve:ssm:..., which the role that Ray gives the head cannot read.
      ImageId: &image ami-unset
      BlockDeviceMappings: &small_disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 150, VolumeType: gp3, Encrypted: true, DeleteOnTermination: true}

  # Keep to one kind of card: a stream fails over only to a generator that gives the same bits.
  gpu:
    min_workers: 0
    max_workers: *gpus
    resources: {GPU: 1}
    node_config:
      InstanceType: g6e.2xlarge  # one L40S
      ImageId: *image
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs:
            VolumeSize: 300
            VolumeType: gp3
            Throughput: 500  # MiB/s. At the default 125, writing 34 GB takes over four minutes
            Encrypted: true
            DeleteOnTermination: true
    worker_setup_commands:
      - sudo bash ~/octavo-source/cluster/install.sh cuda ~/octavo-versions.txt

  cpu:
    min_workers: 0
    max_workers: 2
    resources: {octavo_front: 4}  # as many as the node's one proxy keeps busy
    node_config:
      InstanceType: m7i.2xlarge
      ImageId: *image
      BlockDeviceMappings: *small_disk

# Not the whole checkout: Ray would read all of .venv to hash it.
file_mounts:
  ~/octavo-source/CMakeLists.txt: CMakeLists.txt
  ~/octavo-source/README.md: README.md
  ~/octavo-source/pyproject.toml: pyproject.toml
  ~/octavo-source/cluster: cluster
  ~/octavo-source/deployments: deployments
  ~/octavo-source/kernels: kernels
  ~/octavo-source/octavo: octavo
rsync_exclude: [__pycache__, "*.so"]

# A worker that starts weeks after the head must install the head's versions, or Ray turns it away.
cluster_synced_files: [~/octavo-versions.txt]

setup_commands: []  # left out, it would install a nightly Ray
head_setup_commands:
  - sudo bash ~/octavo-source/cluster/install.sh cpu
  - cp /opt/octavo/versions.txt ~/octavo-versions.txt
worker_setup_commands:
  - sudo bash ~/octavo-source/cluster/install.sh cpu ~/octavo-versions.txt

head_start_ray_commands:
  - ray stop
  - >-
    source ~/octavo-source/cluster/environment.sh &&
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - >-
    source ~/octavo-source/cluster/environment.sh &&
    ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
