// Streams an answer, and resumes it if the scheduler goes away.
//
// Usage: client PRIORITY MAX_TOKENS PROMPT
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"strconv"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	batonv1 "baton/gen/baton/v1"
)

const (
	maxRetries = 120
	retryDelay = 500 * time.Millisecond
)

// stream makes one call, and notes in the request all that is needed to resume it.
func stream(client batonv1.SchedulerServiceClient, request *batonv1.GenerateRequest) (*batonv1.Usage, error) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	call, err := client.Generate(ctx, request)
	if err != nil {
		return nil, err
	}
	for {
		response, err := call.Recv()
		if err != nil {
			return nil, err
		}
		if request.Resume == nil {
			request.RequestId = response.RequestId
			request.Sampling.Seed = response.Seed
			request.Resume = &batonv1.Resume{}
		}
		request.Resume.TokenIds = append(request.Resume.TokenIds, response.TokenIds...)
		request.Resume.TextBytes += int64(len(response.Text))
		if response.Weights != "" {
			request.Resume.Weights = response.Weights
		}
		fmt.Print(response.Text)
		if response.FinishReason != batonv1.FinishReason_FINISH_REASON_UNSPECIFIED {
			return response.Usage, nil
		}
	}
}

func generate(client batonv1.SchedulerServiceClient, request *batonv1.GenerateRequest) (*batonv1.Usage, error) {
	for retries := 0; ; retries++ {
		received := len(request.GetResume().GetTokenIds())
		usage, err := stream(client, request)
		if len(request.GetResume().GetTokenIds()) > received {
			retries = 0 // each outage gets the whole allowance
		}
		code := status.Code(err)
		passing := code == codes.Unavailable || code == codes.ResourceExhausted
		if !passing || request.Resume == nil || retries == maxRetries {
			return usage, err
		}
		if retries == 0 {
			log.Printf("resuming after %d tokens", len(request.Resume.TokenIds))
		}
		time.Sleep(retryDelay)
	}
}

func usage() {
	log.Print("usage: client PRIORITY MAX_TOKENS PROMPT")
	os.Exit(2)
}

func number(text string) *int32 {
	wide, err := strconv.ParseInt(text, 10, 32)
	if err != nil {
		usage()
	}
	value := int32(wide)
	return &value
}

func main() {
	log.SetFlags(0)
	if len(os.Args) != 4 {
		usage()
	}
	request := &batonv1.GenerateRequest{
		Priority: number(os.Args[1]),
		Sampling: &batonv1.Sampling{MaxTokens: number(os.Args[2])},
		Prompt:   os.Args[3],
	}
	scheduler := os.Getenv("BATON_SCHEDULER")
	if scheduler == "" {
		scheduler = "127.0.0.1:50051"
	}
	connection, err := grpc.Dial(scheduler, grpc.WithInsecure())
	if err != nil {
		log.Fatal(err)
	}
	defer connection.Close()

	took, err := generate(batonv1.NewSchedulerServiceClient(connection), request)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println()
	log.Printf("%d tokens, preempted %d times", took.OutputTokens, took.Preemptions)
}
