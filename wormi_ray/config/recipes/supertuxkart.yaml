description: Five SuperTuxKart tracks in one library, from 15 noisy scripted laps each. No gradient step but PlaNet's.
method: search
env:
  id: wormi/SuperTuxKart-v0
domains: &tracks
  fortmagma: {track: fortmagma}
  lighthouse: {track: lighthouse}
  snowmountain: {track: snowmountain}
  volcano_island: {track: volcano_island}
  zengarden: {track: zengarden}
retrieval:
  k: 2
planner:
  reflex: &reflex {actions: [3, 4, 5]}
evaluation:
  splits: *tracks
  episodes: 50
comparison:
  episodes: 4
  planners:
    vote-without-reflex: {kind: vote}
    look-ahead: {kind: look_ahead, reflex: *reflex}
    open-loop: {kind: open_loop, k: 10}
    planet: {kind: planet, cem: {candidates: 64, elites: 8, iterations: 3}}
