// Goroutines check and replace long-lived trees, so the collector never rests.
package main

import (
	"bufio"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"
)

const depth = 12

type tree struct {
	left, right *tree
	value       int
}

func grow(depth, value int) *tree {
	if depth == 0 {
		return &tree{value: value}
	}
	return &tree{grow(depth-1, 2*value), grow(depth-1, 2*value+1), value}
}

func (t *tree) check(depth, value int) {
	if t.value != value {
		panic("a tree is damaged")
	}
	if depth > 0 {
		t.left.check(depth-1, 2*value)
		t.right.check(depth-1, 2*value+1)
	}
}

func awaitCollections(count uint32) {
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	for goal := stats.NumGC + count; stats.NumGC < goal; runtime.ReadMemStats(&stats) {
		time.Sleep(5 * time.Millisecond)
	}
}

func main() {
	runtime.GOMAXPROCS(4)
	debug.SetGCPercent(20)
	var stopping atomic.Bool
	var workers sync.WaitGroup
	for worker := 0; worker < 4; worker++ {
		workers.Add(1)
		go func() {
			defer workers.Done()
			var forest [16]*tree
			for round := 0; !stopping.Load(); round++ {
				slot := round % len(forest)
				if forest[slot] != nil {
					forest[slot].check(depth, round-len(forest))
				}
				forest[slot] = grow(depth, round)
			}
		}()
	}

	awaitCollections(10)
	fmt.Println("ready")
	bufio.NewReader(os.Stdin).ReadString('\n')
	// Pages go back to the kernel, and the allocator counts on getting zeros in their place.
	debug.FreeOSMemory()
	awaitCollections(10)
	stopping.Store(true)
	workers.Wait()
	fmt.Println("passed")
}
