// Skips the batches that spike, and clips the rest.
(import 'tagger.libsonnet') + {
  trainer+: {
    gradient_clipper: { type: 'chain', clippers: [{ type: 'skip_spikes' }, { type: 'auto' }] },
  },
}
