// Streams an answer. Usage: client PRIORITY MAX_TOKENS PROMPT

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include <charconv>
#include <cstdlib>
#include <iostream>
#include <string_view>

#include "baton/v1/scheduler.grpc.pb.h"

namespace {

bool Parse(std::string_view text, int32_t& value) {
  auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc() && end == text.data() + text.size();
}

}  // namespace

int main(int argc, char** argv) {
  int32_t priority, max_tokens;
  if (argc != 4 || !Parse(argv[1], priority) || !Parse(argv[2], max_tokens)) {
    std::cerr << "usage: client PRIORITY MAX_TOKENS PROMPT\n";
    return 2;
  }
  baton::v1::GenerateRequest request;
  request.set_priority(priority);
  request.mutable_sampling()->set_max_tokens(max_tokens);
  request.set_prompt(argv[3]);

  const char* scheduler = std::getenv("BATON_SCHEDULER");
  auto stub = baton::v1::SchedulerService::NewStub(grpc::CreateChannel(
      scheduler ? scheduler : "127.0.0.1:50051", grpc::InsecureChannelCredentials()));

  grpc::ClientContext context;
  auto call = stub->Generate(&context, request);
  baton::v1::GenerateResponse response;
  baton::v1::Usage usage;
  while (call->Read(&response)) {
    std::cout << response.text() << std::flush;
    usage = response.usage();
  }
  if (grpc::Status status = call->Finish(); !status.ok()) {
    std::cerr << "status " << status.error_code() << ": " << status.error_message() << '\n';
    return 1;
  }
  std::cout << std::endl;
  std::cerr << usage.output_tokens() << " tokens, preempted " << usage.preemptions() << " times\n";
}
