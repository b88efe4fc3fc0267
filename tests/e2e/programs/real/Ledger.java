import java.math.BigInteger;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.concurrent.Semaphore;
import java.util.concurrent.ThreadLocalRandom;

/** Threads move money between accounts, amid garbage, compilation and the faults that a JVM handles.
 *  With an argument they go on for ever, and each empty line is answered after more of it. */
public class Ledger {
    static final int THREADS = 4;
    static final BigInteger OPENING = BigInteger.TEN.pow(500);
    static final BigInteger[] accounts = new BigInteger[1000];
    static final Semaphore rounds = new Semaphore(0);
    static volatile boolean stopping;

    static synchronized void transfer(int from, int to, BigInteger amount) {
        accounts[from] = accounts[from].subtract(amount);
        accounts[to] = accounts[to].add(amount);
    }

    static synchronized void audit() {
        BigInteger total = BigInteger.ZERO;
        for (BigInteger account : accounts) total = total.add(account);
        if (!total.equals(OPENING.multiply(BigInteger.valueOf(accounts.length)))) {
            throw new AssertionError("the books do not balance");
        }
    }

    static int overflowStack() {
        return overflowStack() + 1;
    }

    static void work() {
        var random = ThreadLocalRandom.current();
        while (!stopping) {
            for (int i = 0; i < 2000; i++) {
                int from = random.nextInt(accounts.length), to = random.nextInt(accounts.length);
                transfer(from, to, new BigInteger(1000, random));
            }
            audit();
            try {
                overflowStack();
            } catch (StackOverflowError expected) {
                rounds.release();
            }
        }
    }

    public static void main(String[] arguments) throws Exception {
        Arrays.fill(accounts, OPENING);
        Thread.setDefaultUncaughtExceptionHandler((thread, error) -> {
            error.printStackTrace();
            Runtime.getRuntime().halt(1);
        });
        var workers = new ArrayList<Thread>();
        for (int i = 0; i < THREADS; i++) workers.add(new Thread(Ledger::work));
        workers.forEach(Thread::start);

        rounds.acquire(20);
        while (arguments.length > 0 && System.in.read() >= 0) {
            rounds.drainPermits();
            rounds.acquire(THREADS);
            System.out.println("working");
        }
        System.out.println("ready");
        System.in.read();
        System.gc();
        rounds.drainPermits();
        rounds.acquire(40);
        stopping = true;
        for (Thread worker : workers) worker.join();
        audit();
        if (new ProcessBuilder("true").start().waitFor() == 0) System.out.println("passed");
    }
}
