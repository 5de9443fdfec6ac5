description: Crafter, an open world, predicted from random play. Minutes on 2 cores.
method: search
env:
  id: wormi/Crafter-v0
demonstrations:
  episodes: 80
domains:
  crafter: {}
