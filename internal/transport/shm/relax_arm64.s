#include "textflag.h"

TEXT ·relax(SB), NOSPLIT, $0-0
	ISB $15
	RET
