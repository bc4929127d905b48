// Compiled once for each instruction set, which OCTAVO_ISA names.
#include "attention.h"
#include "experts.h"
#include "linear.h"
#include "mamba.h"
#include "quantize.h"
#include "sample.h"

#define OCTAVO_QUOTE(name) #name
#define OCTAVO_NAME(name) OCTAVO_QUOTE(name)

const octavo::Kernels octavo::OCTAVO_ISA = {
    OCTAVO_NAME(OCTAVO_ISA),
    kLanes,
    kQuantize,
    kPack,
    kEmbed,
    kGather,
    kNorm,
    kScale,
    kCombine,
    kStageInput,
    kMatmul,
    kChoose,
    kSort,
    kMix,
    kAngles,
    kRotary,
    kAttention,
    kConvolve,
    kScan,
    kSample,
};
