# A GKE node pool whose nodes take no pod until Usher has seen host-setup finish on them.

variable "cluster" {
  type = string
}

variable "location" {
  type = string
}

resource "google_container_node_pool" "prepared" {
  name               = "prepared"
  cluster            = var.cluster
  location           = var.location
  initial_node_count = 1

  autoscaling {
    min_node_count = 1
    max_node_count = 5
  }

  node_config {
    image_type = "COS_CONTAINERD"

    taint {
      key    = "startup-taint.cluster-autoscaler.kubernetes.io/host-setup"
      value  = "pending"
      effect = "NO_SCHEDULE"
    }
  }
}
