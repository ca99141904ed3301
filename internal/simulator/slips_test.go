package simulator

import (
	"encoding/json"
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

var allSlips = flag.Bool("all-slips", false, "also put the slips into the membership protocol")

// slip is a mistake that the simulator must catch: in a file under internal/, pairs of right and wrong text.
type slip struct {
	name, file string
	changes    []string
}

var membershipSlips = []slip{
	{"no quorum rule", "membership/view.go", []string{"return 2*count > len(v) ||", "return count > 0 ||"}},
	{"both halves win a tie", "membership/view.go", []string{" && in(v[0])", ""}},
	{"no heartbeat proviso", "membership/health.go", []string{"m.quiet(p) < m.timeout && p.heard > m.overslept", "true"}},
	{"a sleeper trusts old heartbeats", "membership/health.go", []string{" && p.heard > m.overslept", ""}},
	{"a sleeper does not read its messages first", "membership/lead.go", []string{"m.settling > 0", "false"}},
	{"a successor keeps nothing", "membership/collect.go", []string{"return entries[:longest]", "return entries[:0*longest]"}},
	{"a majority's acceptance is enough", "membership/lead.go", []string{"!r.answeredBy(p) && !m.lost(p)", "!r.answeredBy(p) && !m.lost(p) && (r.question.Verb == Collect || !m.view.majority(r.answeredBy))", "slices.ContainsFunc(next, missing)", "missing == nil"}},
	{"promises are not kept", "membership/follow.go", []string{"ballot.before(m.promised)", "false"}},
	{"a stale post counts", "membership/follow.go", []string{"message.Applied == m.applied", "true"}},
	{"an own stall counts against others", "membership/health.go", []string{"p.quietSince = min(since, m.now)", "_ = since"}},
}

func TestMembershipSlipsAreCaught(t *testing.T) {
	if !*allSlips {
		t.Skip("needs -all-slips")
	}
	catch(t, "TestMembership", membershipSlips)
}

// catch builds the simulator with each slip in a copy of the production file, and expects the test to fail.
func catch(t *testing.T, test string, slips []slip) {
	verdict := regexp.MustCompile(`seed \d+: at .*`)
	for _, s := range slips {
		t.Run(s.name, func(t *testing.T) {
			command := exec.CommandContext(t.Context(), "go", "test", "-vet=off", "-overlay", overlay(t, s), "-run", "^"+test+"$", ".", "-seeds", "100000")
			output, err := command.CombinedOutput()
			if err == nil || !verdict.Match(output) {
				t.Fatalf("not caught:\n%s", output)
			}
			t.Logf("%.160s", verdict.Find(output))
		})
	}
}

func overlay(t *testing.T, s slip) (path string) {
	must := func(err error) {
		if err != nil {
			t.Fatal(err)
		}
	}
	original, err := filepath.Abs(filepath.Join("..", s.file))
	must(err)
	source, err := os.ReadFile(original)
	must(err)
	for i := 0; i < len(s.changes); i += 2 {
		if count := strings.Count(string(source), s.changes[i]); count != 1 {
			t.Fatalf("%s has %q %d times: update the slip", s.file, s.changes[i], count)
		}
	}
	patched, path := filepath.Join(t.TempDir(), "patched.go"), filepath.Join(t.TempDir(), "overlay.json")
	must(os.WriteFile(patched, []byte(strings.NewReplacer(s.changes...).Replace(string(source))), 0o600))
	replacements, err := json.Marshal(map[string]map[string]string{"Replace": {original: patched}})
	must(err)
	must(os.WriteFile(path, replacements, 0o600))
	return path
}
