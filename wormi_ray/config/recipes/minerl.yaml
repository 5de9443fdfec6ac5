description: MineRL trajectories from `wormi import`, predicted on a CPU.
method: search
imported:
  treechop: episodes/treechop
  navigate: episodes/navigate
encoder:
  width: 512
