package rendezvous

import "context"

// WithPrefix returns a view of store in which key stands for prefix + "/" + key, as in PyTorch's
// PrefixStore.
func WithPrefix(store Store, prefix string) Store {
	return prefixed{store: store, prefix: prefix + "/"}
}

type prefixed struct {
	store  Store
	prefix string
}

func (p prefixed) Set(ctx context.Context, key string, value []byte) error {
	return p.store.Set(ctx, p.prefix+key, value)
}

func (p prefixed) Get(ctx context.Context, key string) ([]byte, error) {
	return p.store.Get(ctx, p.prefix+key)
}

func (p prefixed) Check(ctx context.Context, keys ...string) (bool, error) {
	return p.store.Check(ctx, prefixAll(p.prefix, keys)...)
}

func prefixAll(prefix string, keys []string) []string {
	all := make([]string, len(keys))
	for i, key := range keys {
		all[i] = prefix + key
	}
	return all
}
