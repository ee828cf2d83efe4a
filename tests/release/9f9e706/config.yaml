# Every setting, with its default. Use it with: scoreproxy --config config.yaml
# Flags override SCOREPROXY_* variables, which override this file. See docs/settings.md.

upstream: null               # llama-server: :8080, host:port, a URL or a unix socket
listen: 127.0.0.1:8081       # host:port or a unix socket
model: null                  # the GGUF; null takes the one that llama-server names
upstream_api_key: null       # llama-server's key, for the proxy's own checks only
upstream_api_key_file: null
api_key: null                # what clients must send when there is no upstream
api_key_file: null
add_bos: null                # null follows the GGUF; true or false overrides it
verify_model: true           # compare the scorer's model with llama-server's
log_level: info              # debug, info, warning or error

scorer:
  threads: null              # null takes the physical cores that the process may use
  gpu_layers: null           # null takes all layers if the build finds a GPU
  cache_size: 2 GiB          # host memory for the scores and KV of prefixes
  fast: false                # larger batches; scores then move slightly from run to run
  batch_size: 512            # tokens in a batch; repeatable scoring uses 56 at most
  initial_context: 4096      # the context grows from here on demand
  max_context: null          # null takes llama-server's, or without one the model's
  repack: true               # faster kernels for some formats, on a private copy of the weights
  idle_timeout: null         # seconds until an unused scorer is unloaded
  stall_timeout: 600         # seconds without a finished batch until it is restarted
  max_loaded: 1              # scorers kept loaded behind a router
  rope_scaling: null         # none, linear or yarn; these four mirror llama-server's flags
  rope_freq_base: null
  rope_freq_scale: null
  yarn_orig_ctx: null

fim:
  enabled: true              # false treats the model as one without FIM tokens
  fallback: error            # or drop_suffix, which completes the prefix alone
  order: null                # prefix_first or suffix_first; null asks llama-server
  tokens:                    # an id or a token's text; null takes what libllama finds
    pre: null
    suf: null
    mid: null
    pad: null
    rep: null
    sep: null

limits:
  body_size: 100 MiB         # of a request that the proxy reads
  json_depth: 128
  prompts: 16384             # prompts x samples, or continuations, in one request
  samples: 128               # n and best_of
  logprobs: 256              # alternatives for each token
  reply_entries: 20000000    # tokens x (alternatives + 1) in one reply
  queued_tokens: 16000000    # tokens of all the requests that wait for a scorer
