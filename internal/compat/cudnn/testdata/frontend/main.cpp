// Builds random graphs with cudnn-frontend, runs them on whichever libcudnn is loaded, and checks them in float64.
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "trial.h"

namespace {

const char usage[] = R"(usage: %s [--seed N] [--first N] [--count N] [--family PREFIX] [--match REGEX] [--sm N] [--vendor] [--all] [--survey] [--verbose]
Prints a line for each case that is wrong, refused or unfused, or that crashed, and then the totals.
  --family   only the families whose names start so
  --match    only the cases whose descriptions match
  --sm       the card that the stand-in runtime poses as; by default 80, 90 and 100 in turn
  --vendor   the library is NVIDIA's: allow for its approximate functions, and take its first engine
  --all      a line for every case
  --survey   and say what was left in elements whose values are unspecified
  --verbose  print each graph
)";

// The families take turns, and those that are listed twice get two.
const std::pair<const char *, Family *> families[] = {
    {"attention-forward", attentionForward}, {"attention-backward", attentionBackward}, {"convolution", convolution}, {"matmul", matmul},
    {"pointwise", pointwise}, {"reduction", reduction}, {"norm", normalization}, {"batch-norm-pieces", batchNormPieces},
    {"attention-forward", attentionForward}, {"attention-backward", attentionBackward}, {"convolution", convolution}, {"resample", resample},
    {"pointwise", pointwise}, {"movement", movement}, {"norm", normalization}, {"rng", randomNumbers}, {"rope", rotary},
    {"near-attention", nearAttention}, {"scaled-matmul", scaledMatmul}, {"scaled-quantize", quantization}, {"scaled-experts", experts},
    {"scaled-experts-backward", expertsBackward}, {"scaled-attention", mxfp8Attention},
};

const char *const verdicts[] = {"right", "declined", "refused", "unfused", "wrong", "crashed"};

struct Options : Settings {
    int64_t seed = 1, first = 0, count = 100, sm = 0;
    std::vector<std::pair<const char *, Family *>> families;
    bool all = false;
};

// Progress is shared with the worker process, so that a crash costs one case.
struct Progress {
    int64_t next;
    int64_t totals[std::size(verdicts)];
    char label[200];
};

constexpr unsigned secondsForACase = 60;

// attentionRuns is how many fused attention operations tenslet has run. It has the report written early to find out.
int attentionRuns() {
    void *core = dlopen("libtenslet.so", RTLD_LAZY | RTLD_NOLOAD);
    auto writeReport = core ? reinterpret_cast<void (*)()>(dlsym(core, "tensletGoExit")) : nullptr;
    if (!writeReport) return 0;
    writeReport();
    int runs = 0;
    for (const auto &file : std::filesystem::directory_iterator(getenv("TENSLET_REPORT"))) {
        std::string report;
        std::getline(std::ifstream(file.path()), report);
        for (const std::string key : {"\"attention\":", "\"attention-backward\":"}) {
            if (size_t at = report.find(key); at != report.npos) runs += std::atoi(&report[at + key.size()]);
        }
    }
    return runs;
}

int poseAs(int sm) {
    setenv("STANDIN_SM", std::to_string(sm).c_str(), 1);
    cudaDeviceProp card;
    return cudaGetDeviceProperties(&card, 0) == cudaSuccess ? card.major * 10 + card.minor : sm;
}

Verdict runCase(const Options &o, int64_t index, Progress &progress) {
    auto [name, family] = o.families[index % o.families.size()];
    int sm = poseAs(o.sm ? o.sm : 80 + index / o.families.size() % 3 * 10);
    std::snprintf(progress.label, sizeof progress.label, "--family %s --seed %ld --first %ld --count 1 --sm %d", name, o.seed, index, sm);
    Trial trial(o, Trial(o, o.seed, sm).next() + Trial(o, index, sm).next() * 3, sm);
    Failure outcome{Verdict::Right, ""};
    try {
        family(trial);
    } catch (const Failure &failure) {
        outcome = failure;
    } catch (const std::exception &thrown) {
        outcome = {Verdict::Refused, thrown.what()};
    }
    if (o.all || outcome.verdict > Verdict::Declined) {
        std::replace(outcome.reason.begin(), outcome.reason.end(), '\n', ' ');
        std::printf("%s %s:%s: %.600s\n", verdicts[int(outcome.verdict)], progress.label, trial.description.c_str(), outcome.reason.c_str());
    }
    return outcome.verdict;
}

void work(Options &o, Progress &progress) {
    o.gpu = !dlsym(RTLD_DEFAULT, "standInRuntime");
    accuracy.tensorCores = o.gpu;
    if (o.vendor) accuracy.function = 0x1p-10;
    else o.attentionRuns = attentionRuns;
    for (Verdict last = Verdict::Right; progress.next < o.first + o.count && last != Verdict::Crashed; progress.next++) {
        alarm(secondsForACase);
        last = runCase(o, progress.next, progress);
        progress.totals[int(last)]++;
    }
}

bool parse(int argc, char **argv, Options &o) {
    const std::map<std::string, int64_t *> numbers = {{"--seed", &o.seed}, {"--first", &o.first}, {"--count", &o.count}, {"--sm", &o.sm}};
    const std::map<std::string, bool *> switches = {{"--vendor", &o.vendor}, {"--all", &o.all}, {"--survey", &o.survey}, {"--verbose", &o.verbose}};
    std::string prefix;
    for (int i = 1; i < argc; i++) {
        std::string flag = argv[i];
        if (switches.count(flag)) *switches.at(flag) = true;
        else if (numbers.count(flag) && i + 1 < argc) *numbers.at(flag) = std::atoll(argv[++i]);
        else if (flag == "--family" && i + 1 < argc) prefix = argv[++i];
        else if (flag == "--match" && i + 1 < argc) o.match = argv[++i];
        else return false;
    }
    o.all |= o.survey;
    std::copy_if(std::begin(families), std::end(families), std::back_inserter(o.families), [&](auto f) { return std::string(f.first).find(prefix) == 0; });
    return !o.families.empty();
}

} // namespace

int main(int argc, char **argv) {
    Options o;
    if (!parse(argc, argv, o)) return std::fprintf(stderr, usage, argv[0]), 2;
    std::setvbuf(stdout, nullptr, _IOLBF, 0);
    std::string reports = std::filesystem::temp_directory_path() / "frontend-XXXXXX";
    void *shared = mmap(nullptr, sizeof(Progress), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shared == MAP_FAILED || !mkdtemp(reports.data())) return std::perror(argv[0]), 2;
    setenv("TENSLET_REPORT", reports.c_str(), 1);

    Progress &progress = *static_cast<Progress *>(shared);
    for (progress.next = o.first; progress.next < o.first + o.count;) {
        pid_t worker = fork();
        if (worker == 0) work(o, progress), _exit(0);
        int status = 0;
        if (worker < 0 || waitpid(worker, &status, 0) < 0) return std::perror(argv[0]), 2;
        if (status == 0) continue;
        std::printf("crashed %s: %s\n", progress.label, WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "exited");
        progress.totals[int(Verdict::Crashed)]++, progress.next++;
    }
    std::filesystem::remove_all(reports);
    for (size_t i = 0; i < std::size(verdicts); i++) std::printf("%s%ld %s", i ? ", " : "total: ", progress.totals[i], verdicts[i]);
    std::printf("\n");
    return progress.totals[int(Verdict::Right)] + progress.totals[int(Verdict::Declined)] != o.count;
}
