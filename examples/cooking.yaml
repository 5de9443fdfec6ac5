env: {id: cooking:Cooking-v0}
imported: {kitchen: episodes/cooking}
evaluation:
  splits: {unseen: {games: games/test}}
