apiVersion: v2
name: keeplb
description: Highly available addresses for LoadBalancer Services on bare metal
type: application
version: 0.1.0
appVersion: 0.1.0
keywords: [load-balancer, bare-metal, keepalived, vrrp]
