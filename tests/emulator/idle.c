/* The driver calls that have nothing to do here, and those that are not emulated. They read no
 * argument, so one body serves them all. */
#include "emulator/module.h"

__attribute__((used)) static unsigned succeed(void) {
    return 0;
}

__attribute__((used)) static unsigned refuse(void) {
    return EMU_FAILED;
}

#define CALL(body, name) __attribute__((visibility("default"), alias(#body))) unsigned name(void)
#define CALLS(body, cuda_name, hip_name)                                                           \
    CALL(body, cuda_name);                                                                         \
    CALL(body, hip_name)

CALL(succeed, cuInit);
CALL(succeed, cuKernelSetAttribute);
CALL(succeed, cuKernelGetFunction);
CALL(succeed, cuThreadExchangeStreamCaptureMode);
CALLS(succeed, cuStreamCreate, hipStreamCreateWithFlags);
CALLS(succeed, cuStreamSynchronize, hipStreamSynchronize);
CALLS(succeed, cuEventCreate, hipEventCreateWithFlags);

CALLS(refuse, cuLaunchHostFunc, hipLaunchHostFunc);
CALLS(refuse, cuEventRecord, hipEventRecord);
CALLS(refuse, cuEventElapsedTime, hipEventElapsedTime);
CALLS(refuse, cuStreamBeginCapture_v2, hipStreamBeginCapture);
CALLS(refuse, cuStreamEndCapture, hipStreamEndCapture);
CALLS(refuse, cuGraphInstantiateWithFlags, hipGraphInstantiateWithFlags);
CALLS(refuse, cuGraphDestroy, hipGraphDestroy);
CALLS(refuse, cuGraphLaunch, hipGraphLaunch);
CALLS(refuse, cuGraphExecDestroy, hipGraphExecDestroy);
