package launch

import (
	"os"
	"slices"
	"strconv"
	"strings"
)

const replacementPrefix = "MOONCAKE_REPLACEMENT="

// rankEnvironment adds torchrun's variables to this process's. Of two with one name, the last counts.
func rankEnvironment(store *Store, rank, size int, isReplacement bool) []string {
	env := slices.DeleteFunc(os.Environ(), func(entry string) bool { return strings.HasPrefix(entry, replacementPrefix) })
	if size > 1 && os.Getenv("OMP_NUM_THREADS") == "" {
		env = append(env, "OMP_NUM_THREADS=1") // or each rank starts a thread for every core
	}
	env = append(env, store.Variables...)
	env = append(env, "GROUP_RANK=0", "GROUP_WORLD_SIZE=1", "TORCHELASTIC_RESTART_COUNT=0")
	for _, scope := range []string{"", "LOCAL_", "ROLE_"} {
		env = append(env, scope+"RANK="+strconv.Itoa(rank), scope+"WORLD_SIZE="+strconv.Itoa(size))
	}
	if isReplacement {
		env = append(env, replacementPrefix+"1")
	}
	return env
}
